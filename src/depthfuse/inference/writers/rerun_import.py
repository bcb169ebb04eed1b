"""Imports the Rerun SDK, which only the output "rerun" requires."""

import os

from depthfuse.errors import DepthfuseError

APPLICATION_ID = "depthfuse"

_TELEMETRY_VARIABLE = "TELEMETRY_ENABLED"


def import_rerun() -> None:
    """Import the SDK with its telemetry disabled. Raise DepthfuseError if it is missing or would write nothing."""
    # The SDK reads this variable on import. Other software uses the same name, so its value is restored.
    previous_value = os.environ.pop(_TELEMETRY_VARIABLE, None)
    try:
        import rerun
    except ModuleNotFoundError:
        raise DepthfuseError(
            "The output rerun requires the package rerun-sdk. Run `pip install 'depthfuse[viewer]'`."
        ) from None
    finally:
        if previous_value is not None:
            os.environ[_TELEMETRY_VARIABLE] = previous_value
    if not rerun.is_enabled(rerun.RecordingStream(APPLICATION_ID)):
        raise DepthfuseError("The environment variable RERUN disables the output rerun. Unset it, or omit this output.")
