import pytest

import aiotf
from aiotf._graph.analysis import read_program
from aiotf._program.program import FreshNames, Program, new_node
from aiotf._program.references import CONTROL, Reference


@pytest.mark.parametrize(
    ("text", "parsed"),
    [("a/b", ("a/b", 0, "")), ("a:2", ("a", 2, "")), ("^a", ("a", CONTROL, "")), ("a:out:1", ("a", 1, "out"))],
)
def test_a_reference_is_parsed_and_written_back(text, parsed):
    assert Reference.parse(text) == parsed
    assert str(Reference.parse(text)) == text


def test_a_program_finds_what_a_run_needs_and_imports_again():
    graph = aiotf.Graph()
    start = graph.op("Neg", graph.placeholder("int32", [], name="x"), name="start")
    end = graph.while_loop(lambda i: i < 5, lambda i: i + 1, [start])[0]
    program = Program.parse(graph.to_graph_def())
    needed = list(read_program([end.op]).nodes)
    assert needed.index("x") < needed.index("start") < needed.index(end.op.name)
    assert "x" not in read_program([end.op], [start]).nodes
    assert len(read_program([end.op]).functions) == 2
    assert not read_program([start.op]).functions

    name = FreshNames(program.nodes)("start")
    program.nodes[name] = new_node(name, "Abs", ["start"], T={"type": 3})
    assert aiotf.Graph.from_graph_def(program.serialize())["start_1"].type == "Abs"
