"""Sequences: calls of a model that pass state on from one to the next.

A sequence's state is a dict of arrays that is never changed, only replaced. A step reads the dict that it was given
at its turn, and makes a new one. So a step that is stopped, fails or is run again has nothing to undo.

| File | Job | Runs on |
|---|---|---|
| `sequence` | The public class | The caller's task |
| `turns` | The order of steps, when a step takes effect, and the sequence's lifetime | Any thread, under LOCK |
| `state_map`, `endpoint` | What `state=` means for a version, and for one of its signatures | Workers, once made |
| `batcher`, `runner`, `layout` | Which steps run together, their run, and where each one's state lies in it | Workers |
| `cohort` | The state that a batch's sequences keep joined | Any thread, under LOCK |
"""
