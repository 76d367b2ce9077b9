from tests.support.command_line import command, echo  # noqa: F401
