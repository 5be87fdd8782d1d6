"""`Trace`: a view of one backward graph, which names the first operation to make a NaN or an Inf."""

import functools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from gradvitals.log import guarded
from gradvitals.pytorch import internals
from gradvitals.pytorch.grading import grade, is_mask
from gradvitals.pytorch.inventory import Inventory
from gradvitals_kernels.formats import HAS_NAN

type Root = Tensor | GradientEdge  # a pipeline's stage frees its output, and starts backward from the edge

_SHOWN_VALUES = 6
_OPERANDS = ("self", "other", "input", "mat1", "mat2", "weight")  # never masks
# These only move values about, so they cannot make a bad one.
_MOVES = "View UnsafeView T Transpose Permute Squeeze Unsqueeze Slice Select Alias Clone Split Cat Stack Unbind"
_MOVERS = frozenset(f"{name}Backward{variant}" for name in _MOVES.split() for variant in "012")


@dataclass(frozen=True)
class Culprit:
    operation: str  # autograd's name for it, such as "SqrtBackward0"
    phase: str  # "forward" or "backward"
    saved: dict[str, Tensor] = field(repr=False)  # what it kept for backward, by autograd's names
    detail: str
    sequence_number: int = field(repr=False)

    def __str__(self) -> str:
        return self.detail


@dataclass(frozen=True)
class BackwardReport:
    culprit: Culprit | None  # None if the loss and every gradient are finite
    unreachable: list[str]  # the trainable parameters that the graph does not lead to


class Trace:
    """Make it before backward. Given a model, or a mapping of names to parameters, it says which are unreachable."""

    def __init__(self, loss: Root, parameters: torch.nn.Module | Mapping[str, Tensor] | None = None) -> None:
        if not isinstance(loss, Tensor | GradientEdge):
            raise TypeError(f"loss must be a tensor, got a {type(loss).__name__}")
        if isinstance(loss, Tensor) and not loss.requires_grad:
            raise ValueError("loss has no graph: it does not require a gradient")
        if isinstance(parameters, torch.nn.Module):
            parameters = {item.name: item.tensor for item in Inventory(parameters, [], []).items}
        elif parameters is not None and not isinstance(parameters, Mapping):
            raise TypeError(f"parameters must be a module or map names to tensors, got a {type(parameters).__name__}")
        self._loss, self._parameters = loss, parameters or {}
        self._root = (get_gradient_edge(loss) if isinstance(loss, Tensor) else loss).node
        self._edges = _walk(self._root)
        self._blamed: dict[Any, Culprit] = {}  # for the bad gradient that each node is sent
        self._in_loss: Culprit | None = None
        self._reached_in_backward: set[int] = set()
        self._handles: list[Any] = []

    def saved_values(self) -> dict[str, Tensor]:
        """Keyed `NUMBER.OPERATION.NAME`, in the order of forward. What checkpointing will compute again is left out."""
        nodes = enumerate(sorted(self._edges, key=internals.sequence_number_of))
        return {f"{i}.{node.name()}.{name}": value for i, node in nodes for name, value in internals.saved_by(node)}

    def try_backward(self, gradient: Tensor | None = None, *, retain_graph: bool = False) -> BackwardReport:
        """Runs backward, which leaves the gradients as `loss.backward()` would. A NaN raises nothing."""
        self.arm()
        try:
            torch.autograd.backward([self._loss], [gradient], retain_graph)  # type: ignore[arg-type]
        finally:
            culprit = self.disarm()
        reached = {id(node.variable) for node in self._edges if hasattr(node, "variable")} | self._reached_in_backward
        missed = [name for name, p in self._parameters.items() if p.requires_grad and id(p) not in reached]
        return BackwardReport(culprit, missed)

    def arm(self) -> None:
        """Watches a backward that someone else runs."""
        self._blamed, self._reached_in_backward = {}, set()
        if grade(self._loss, may_wait=True):  # saved values are freed as backward goes
            self._in_loss = _in_forward(self._edges) or _made_the_loss(self._root, self._edges)
        else:
            for node in filter(self._edges.get, self._edges):
                self._hook(node)
        # Reentrant checkpointing keeps its parameters out of the graph.
        for parameter in self._parameters.values():
            if parameter.requires_grad and parameter.is_leaf:
                self._handles.append(parameter.register_post_accumulate_grad_hook(self._reach))

    def disarm(self) -> Culprit | None:
        """A bad value that was masked before it reached a parameter has no culprit."""
        for handle in self._handles:
            handle.remove()
        self._handles = []
        at_leaves = (culprit for node, culprit in self._blamed.items() if not self._edges[node])
        return self._in_loss or max(at_leaves, key=lambda culprit: culprit.sequence_number, default=None)

    def _hook(self, node: Any) -> None:
        if internals.is_custom(node):  # with a hook after it, torch would refuse it `input_grad_buffers`
            self._handles.append(node.register_prehook(functools.partial(self._check_incoming, node)))
            self._handles.append(internals.AfterCustomBackward(node, functools.partial(self._check, node, incoming=())))
        else:
            self._handles.append(node.register_hook(functools.partial(self._check, node)))

    @guarded
    def _check_incoming(self, node: Any, incoming: tuple[Any, ...]) -> None:
        if node not in self._blamed and any(grade(gradient, may_wait=True) for gradient in incoming):
            self._blamed[node] = _blame(node, incoming)

    def _reach(self, parameter: Tensor) -> None:
        self._reached_in_backward.add(id(parameter))

    @guarded
    def _check(self, node: Any, outgoing: tuple[Any, ...], incoming: tuple[Any, ...]) -> None:
        if (culprit := self._blamed.get(node)) is None and node.name() in _MOVERS:
            return
        for target, gradient in zip(self._edges[node], outgoing, strict=False):
            if target is not None and grade(gradient, may_wait=True):
                culprit = culprit or _blame(node, incoming)
                self._blamed.setdefault(target, culprit)


def first_root(roots: Any) -> Root | None:
    """Of those that `torch.autograd.backward` was given."""
    roots = [roots] if isinstance(roots, Tensor | GradientEdge) else roots
    return next((root for root in roots if isinstance(root, GradientEdge) or root.requires_grad), None)


def _walk(root: Any) -> dict[Any, list[Any]]:
    """Each node at or below the root, with the nodes that it sends gradients to."""
    edges: dict[Any, list[Any]] = {}
    due = [root]
    while due:
        if (node := due.pop()) is not None and node not in edges:
            edges[node] = [target for target, _ in node.next_functions]
            due += edges[node]
    return edges


def _bad_saved(node: Any) -> Iterator[tuple[str, Tensor, int]]:
    for name, value in internals.saved_by(node):
        if (found := grade(value, may_wait=True)) and (name in _OPERANDS or not is_mask(value, found)):
            yield name, value, found


def _blame(node: Any, incoming: tuple[Any, ...]) -> Culprit:
    if any(grade(gradient, may_wait=True) for gradient in incoming):
        return _culprit(node, "backward", "A hook or a sum of gradients made it, on the way into {}")
    # Nothing below this node has run yet, so what it saved is still there.
    in_forward = any(_bad_saved(node)) and _in_forward(_walk(node))
    return in_forward or _culprit(node, "backward", "{} made it from a finite gradient")


def _in_forward(nodes: Iterable[Any]) -> Culprit | None:
    """From the earliest bad value that was saved. An operation that saves nothing leaves no evidence."""
    bad = [(node, *saved) for node in sorted(nodes, key=internals.sequence_number_of) for saved in _bad_saved(node)]
    if first_nan := next((node for node, *_, found in bad if found == HAS_NAN), None):
        upstream = _walk(first_nan)  # an Inf elsewhere may be a masked logit
        bad = [one for one in bad if one[0] in upstream]
    if not bad:
        return None
    node, name, value, _ = bad[0]
    maker = value.grad_fn
    while maker is not None and maker.name() in _MOVERS and len(maker.next_functions) == 1:
        maker = maker.next_functions[0][0]
    if maker is None or hasattr(maker, "variable"):
        return _culprit(node, "forward", f"It came from outside the graph, as the `{name}` of {{}}")
    return _culprit(maker, "forward", "The first bad value that the graph holds came out of the forward of {}")


def _made_the_loss(root: Any, edges: dict[Any, list[Any]]) -> Culprit:
    """Every saved value is finite, so it was the last operation that saved any, or one after it."""
    latest_first = sorted(filter(edges.get, edges), key=internals.sequence_number_of)[::-1]
    saves = (node for node in latest_first if any(value.requires_grad for _, value in internals.saved_by(node)))
    return _culprit(next(saves, root), "forward", "The loss went bad in the forward of {}, or after it")


def _culprit(node: Any, phase: str, sentence: str) -> Culprit:
    saved = {name: value.detach() for name, value in internals.saved_by(node)}
    shown = " and ".join(f"{name} {_shown(value)}" for name, value in list(saved.items())[:3])
    detail = sentence.format(node.name()) + (f", which saved {shown}" if shown else "")
    return Culprit(node.name(), phase, saved, detail, internals.sequence_number_of(node))


def _shown(value: Tensor) -> str:
    if type(value) is not Tensor or value.layout is not torch.strided or value.is_complex() or value.is_meta:
        return f"of shape {list(value.shape)}"
    values = value.flatten().cpu().double()
    if len(values) <= _SHOWN_VALUES:
        return f"[{', '.join(f'{x:.6g}' for x in values.tolist())}]"
    counts = ((values == 0, "zero"), (values.isnan(), "NaN"), (values.isinf(), "Inf"))
    held = "".join(f", {int(mask.sum()):,} {kind}" for mask, kind in counts if mask.any())
    finite = values[values.isfinite()]
    span = f" from {finite.min():.6g} to {finite.max():.6g}" if len(finite) else ""
    return f"({len(values):,} values{span}{held})"
