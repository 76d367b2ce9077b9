from tests.support.command_line import command, echo, predict, samples  # noqa: F401
