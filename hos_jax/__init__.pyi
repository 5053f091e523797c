import ish_jax.io.errors

from .config import Config as Config
from .config import LossTerm as LossTerm
from .config import load_config as load_config
from .config import with_variants as with_variants
from .data.synthetic import draw_people as draw_people
from .inference.export import export_model as export_model
from .inference.model import Model as Model
from .inference.model import load as load
from .model.backbones.interface import Backbone as Backbone
from .recipes import Phase as Phase
from .recipes import Recipe as Recipe
from .recipes import Schedule as Schedule
from .report.page import report_html as report_html
from .scoring.metrics import Scores as Scores
from .scoring.metrics import score as score
from .search.calibration import calibrate_threshold as calibrate_threshold
from .search.gallery import Gallery as Gallery
from .search.picture import ranked_picture as ranked_picture
from .search.tracklets import TrackletGallery as TrackletGallery
from .training.run import fit as fit

__version__: str
InputError = ish_jax.io.errors.InputError  # lazy_loader accepts only relative `from` imports
