"""The errors that a command reports as one message, and the exit status of each."""

import difflib
from collections.abc import Iterable

EXIT_FAILURE = 1
EXIT_BAD_INPUT = 2
EXIT_PREEMPTED = 75  # EX_TEMPFAIL: run it again

STALE_PARAMETER = (
    "model: a parameter was used through a reference that was kept from before the model was wrapped, such as a plain "
    "list. This backend puts other tensors in the parameters' places: read each from its module when it is needed."
)


class AccelError(Exception):
    """A failure whose message says all that there is to say, so no traceback is shown."""

    exit_status = EXIT_FAILURE
    announced = False
    """Whether the job has already shown the message, so that its ranks need not repeat it."""


class ConfigurationError(AccelError):
    """The user's input is wrong: a config, an option, a data file or a run folder."""

    exit_status = EXIT_BAD_INPUT


class DataError(ConfigurationError):
    """A file can't be read as what it should be."""


class CheckpointError(ConfigurationError):
    """A checkpoint or a weights file is missing, damaged, or made for another model."""


class DamagedCheckpoint(CheckpointError):
    """A checkpoint's files are not as they were written, so an earlier one may do instead."""


class TrainingError(AccelError):
    """Training can't go on: the loss is not a number, a save failed, or a rank was lost."""


class RankLost(TrainingError):
    """A rank died or froze, or the ranks lost each other. A restart may heal that."""


class PassTooLarge(TrainingError):
    """A pass ran out of memory, and the run's record now says what a restart should do otherwise."""


class Preempted(AccelError):
    """A signal stopped training, and a checkpoint was saved."""

    exit_status = EXIT_PREEMPTED


def error_for_status(status: int, message: str, kind: str = "") -> AccelError:
    """Rebuild the error that another process reported by its exit status, its message and the name of its class."""
    for healable in RankLost, PassTooLarge:
        if kind == healable.__name__:
            return healable(message)
    return {EXIT_BAD_INPUT: ConfigurationError, EXIT_PREEMPTED: Preempted}.get(status, TrainingError)(message)


def did_you_mean(name: str, candidates: Iterable[str]) -> str:
    """Return " Did you mean ...?" with the nearest candidate, or an empty string if none is near."""
    folded = {candidate.lower().replace("-", "_"): candidate for candidate in candidates}
    nearest = difflib.get_close_matches(name[:200].lower().replace("-", "_"), folded, n=1)
    return f" Did you mean '{folded[nearest[0]]}'?" if nearest else ""


def some_of(items: Iterable[object], most: int = 8) -> str:
    """Join the first `most` items for a message, and count the rest."""
    words = [str(item) for item in items]
    return ", ".join(words[:most]) + (f" and {len(words) - most} more" if len(words) > most else "")
