"""Options, logging and error handling that the commands share."""
