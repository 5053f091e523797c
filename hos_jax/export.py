"""Writes an inference-only model and its StableHLO and ONNX programs.

The programs run without hos_jax. ONNX needs the extra `onnx`.
"""

import hos_jax
from hos_jax.cli import command


def main(arguments: list[str] | None = None) -> None:
    """Runs the command on `arguments`, by default `sys.argv`."""
    parser = command.create_parser("export", __doc__)
    command.add_model_options(parser, precision=False)
    parser.add_argument("--out", required=True, metavar="DIR", help="a new directory")
    parser.add_argument(
        "--precision", default="float32", choices=("float32", "int8"), help="int8 also writes model.int8.onnx"
    )
    options = parser.parse_args(arguments)
    command.initialize_jax()

    model = hos_jax.load(options.model, options.precision)
    hos_jax.export_model(model, options.out, options.flip)
    print(f"Wrote {options.out}. It maps {model.height} x {model.width} images to {model.dimension} values.")


if __name__ == "__main__":
    command.run(main)
