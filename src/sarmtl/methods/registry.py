"""Create the training method that the settings select."""

from sarmtl import components
from sarmtl.errors import UserError
from sarmtl.methods.dann import Dann
from sarmtl.methods.fixmatch import FixMatch
from sarmtl.settings import Settings
from sarmtl.training.method import Method
from sarmtl.training.streams import LABELLED, UNLABELLED, Stream


def _check_requirements(method: Method, settings: Settings) -> None:
    streams = method.streams
    views = {view for stream in streams.values() for view in stream.views}
    if (
        not {LABELLED} <= streams.keys() <= {LABELLED, UNLABELLED}
        or streams[LABELLED].views[:1] != Stream().views
        or not views <= {"strong", "weak", "plain"}
    ):
        raise UserError(
            f"The method's streams are {dict(streams)}, but must be `labelled` and optionally "
            "`unlabelled`, with the views strong, weak or plain, and strong first in `labelled`."
        )
    if method.uses_unlabelled_chips and not settings.data.unlabelled:
        raise UserError(f"The method {type(method).__name__} needs data.unlabelled.")
    if method.assigns_pseudo_labels and settings.trainer.max_epochs < 2:
        raise UserError(
            f"The method {type(method).__name__} needs trainer.max_epochs of at least 2, because "
            "it assigns pseudo-labels between epochs."
        )
    if settings.data.clutter and len(streams[LABELLED].views) > 1:
        raise UserError(
            f"The method {type(method).__name__} uses several labelled views, which cannot be "
            "combined with data.clutter. Leave data.clutter unset."
        )


def create_method(settings: Settings) -> Method:
    """Return the run's method.

    Raises:
        UserError: If the method is invalid, or needs unlabelled chips that the run lacks.
    """

    def create_self_training() -> Method:
        from sarmtl.methods.self_training import SelfTraining  # SciPy is slow to import.

        return SelfTraining(settings.self_training)

    built_in = {
        "auto": create_self_training if settings.data.unlabelled else Method,
        "supervised": Method,
        "self_training": create_self_training,
        "fixmatch": FixMatch,
        "dann": Dann,
    }
    method = components.create_component("method", settings.method, built_in)
    if not isinstance(method, Method):
        raise UserError(f"method must be a subclass of sarmtl.methods.Method, not {method}.")
    _check_requirements(method, settings)
    return method
