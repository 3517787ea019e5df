"""`compress`: from whatever the user has to a small agent with its evidence."""

from fuzzy_gym.agents.compressed import CompressedAgent
from fuzzy_gym.certification.setup import Setup
from fuzzy_gym.compression.pipeline import compress_teacher
from fuzzy_gym.compression.progress import Progress
from fuzzy_gym.compression.repeat_command import command
from fuzzy_gym.compression.teachers import load_teacher
from fuzzy_gym.keywords import function_of
from fuzzy_gym.options import CompressOptions, EnvironmentOptions, SearchOptions, TeacherOptions
from fuzzy_gym.runtime.interrupts import sigterm_as_interrupt

# Omitted from a report's command: the teacher is positional, and the rest do not affect the result.
_NOT_REPEATED = ("teacher", "verbose", "n_jobs", "scheduler")


class Interrupted(KeyboardInterrupt):
    """Ctrl-C or SIGTERM stopped `compress`. `student` is the best so far, with no verdict."""

    def __init__(self, student: CompressedAgent) -> None:
        super().__init__("the best student so far is this exception's `student`")
        self.student = student


@function_of(CompressOptions)
def compress(options: CompressOptions) -> CompressedAgent:
    """Find the smallest policy that keeps a teacher's return, and certify it.

    The keywords are defined and documented in `fuzzy_gym.options`.

    Returns:
        The student, whatever its verdict: read `report["verdict"]` and `report["summary"]`.

    Raises:
        FuzzyGymError: For input that cannot be used. The message names the cause.
        KeyboardInterrupt: On Ctrl-C or SIGTERM. Once there is a student, it is the exception's
            `student`.

    Examples:
        >>> small = compress("afcdrl/CartPole-v1", n_jobs=1)
        >>> small.report["verdict"]
        'pass'
    """
    setup, search_options = Setup.of(options), options.only(SearchOptions)
    keywords = {name: value for name, value in options.given().items() if name not in _NOT_REPEATED}
    with sigterm_as_interrupt():
        teacher = load_teacher(options.teacher, **options.given(EnvironmentOptions, TeacherOptions))
        result = compress_teacher(
            teacher,
            search_options,
            setup,
            Progress(options.verbose),
            command(options.teacher, keywords),
        )
    student = CompressedAgent.of(result, teacher.env)
    if result.report.run.interrupted:
        raise Interrupted(student)
    return student
