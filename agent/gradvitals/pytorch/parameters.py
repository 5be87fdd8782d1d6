"""The parameters of one stream and their layout, kept up with as the model changes."""

import hashlib
import itertools
import math
import operator
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import fields, replace
from typing import Any

import torch

from gradvitals.integrations.deepspeed.support import is_under_zero
from gradvitals.layouts import make_layout, split_by_hand, with_forms
from gradvitals.pytorch import internals
from gradvitals.pytorch.inventory import Inventory, Item
from gradvitals.pytorch.placements import UNDECLARED, MeshReader
from gradvitals.settings import Settings
from gradvitals_kernels.spans import CODE, LENGTH, Spans, locate
from gradvitals_protocol.limits import MAX_PARAMETERS
from gradvitals_protocol.messages import Layout
from gradvitals_protocol.text import clean_name, counted

Follow = Callable[[list[tuple[str, torch.nn.Module]]], None]
_VIEWS_IN_A_TURN, _MOST_TURNS = 256, 8


class Parameters:
    """An optimizer's parameters. The first optimizer also gets those of the model that no optimizer has."""

    def __init__(
        self, model: torch.nn.Module, optimizers: Sequence[torch.optim.Optimizer], index: int, settings: Settings
    ) -> None:
        self.meshes = MeshReader()
        self.model = weakref.ref(model)
        # A list of modules made just for `attach` has no other owner.
        self._container = model if type(model) in (torch.nn.ModuleList, torch.nn.ModuleDict) else None
        self._optimizers = [weakref.ref(optimizer) for optimizer in optimizers]
        self._index, self._settings = index, settings
        self._follow: Follow | None = None
        self.ties: dict[str, str] = {}
        self.untied: list[str] = []  # two names that shared a parameter, until that is reported
        self._wrappers: weakref.WeakSet[Any] = weakref.WeakSet()
        self.layout = make_layout([], settings)
        self._forms: tuple[list[int], list[int]]  # each gradient's length and format, when last seen
        self._rescan(model)

    def tell_modules_to(self, follow: Follow) -> None:
        """Now, and whenever they may have changed."""
        self._follow = follow
        if (model := self.model()) is not None:
            self._rescan(model)

    def refresh(self, *, thoroughly: bool = False) -> None:
        """Follows parameters that were replaced, added or removed.

        The optimizers are looked at every time. A large model's modules take turns, so a parameter that no optimizer
        has may be met a few steps late.
        """
        self._shares.rotate()
        views, seen = self._whole if thoroughly else self._shares[0]
        if not _are_same(self._members(views), seen) and (model := self.model()) is not None:
            self._rescan(model)

    def meet(self, wrapper: Any) -> None:
        """Takes account of a DDP, FSDP1 or pipeline stage that may be around these parameters."""
        if wrapper not in self._wrappers and (model := self.model()) is not None:
            self._wrappers.add(wrapper)
            self._rescan(model)

    @property
    def lengths(self) -> list[int]:
        """Of what this rank holds of each gradient, when it was last seen."""
        return self._forms[0]

    def is_inside(self, ddp: Any) -> bool:
        return any(ours() is ddp for ours in self.ddps)

    def holds_any(self, tensors: Sequence[Any]) -> bool:
        return not self.ids.isdisjoint(map(id, tensors))

    def positions_of(self, tensors: Sequence[Any]) -> list[int]:
        wanted = set(map(id, tensors))
        return [position for position, tensor in enumerate(self.tensors) if id(tensor) in wanted]

    def positions_in_groups(self, numbers: list[int]) -> list[int]:
        groups = optimizer.param_groups if (optimizer := self._optimizers[self._index]()) else []
        return self.positions_of(
            [p for number, group in enumerate(groups) if number in numbers for p in group["params"]]
        )

    def has_strays(self) -> bool:
        """Whether the optimizer holds tensors that are not in the model and get no gradient."""
        return any(item.is_outside and item.tensor.grad is None for item in self.items)

    def locate_gradients(self, left_out: Sequence[int]) -> tuple[Spans, list[int]]:
        """What this rank holds of the gradients, and the positions of those that are frozen or left out."""
        gradients = self._held_gradients()
        moved = False
        for i in self._dtensors:
            if gradients[i] is not None and gradients[i].placements != self._placements[i]:  # a gradient has its own
                self._placements[i], moved = gradients[i].placements, True
        for i in self._indirect:
            gradients[i] = self.gradient_at(i)
        for i in left_out:
            gradients[i] = None
        spans = locate(gradients)
        lengths, codes = spans.cells[LENGTH::3], spans.cells[CODE::3]
        for i in spans.absent:
            lengths[i], codes[i] = self._forms[0][i], self._forms[1][i]
        if moved or (lengths, codes) != self._forms:  # as after `.half()`, or a lazy module's first forward
            self._forms = lengths, codes
            self._describe()
        return spans, [*left_out, *(i for i in spans.absent if not self.tensors[i].requires_grad)]

    def gradient_at(self, position: int) -> Any:
        item = self.items[position]
        if (gradient := item.tensor.grad) is None or not item.tensor.requires_grad:
            return None
        if item.part is not None:
            return gradient[item.part.span] if item.part.original is None else gradient
        return internals.local_part(gradient) if internals.is_dtensor(gradient) else gradient

    def size_at(self, position: int) -> int:
        item = self.items[position]
        return math.prod(item.tensor.shape if item.shape is None else item.shape)

    def weights_at(self, position: int) -> Any:
        """None where they are split in another way than their gradient."""
        item = self.items[position]
        if item.part is not None:
            return internals.fsdp1_weights(item.part.flat).detach()[item.part.span]
        if not internals.is_dtensor(item.tensor):
            return item.tensor
        pairs = zip(item.tensor.placements, self._placements[position], strict=True)
        alike = all(
            weights == gradient or (weights.is_replicate() and gradient.is_partial()) for weights, gradient in pairs
        )
        return internals.local_part(item.tensor).detach() if alike else None

    def _held_gradients(self) -> list[Any]:
        return [p.grad if p.requires_grad else None for p in self.tensors]

    def _take_inventory(self, model: torch.nn.Module) -> Inventory:
        return Inventory(model, [reference() for reference in self._optimizers], self._wrappers)

    def _members(self, views: Sequence[Iterable[Any]]) -> list[Any]:
        members = list(itertools.chain.from_iterable(views))
        for reference in self._optimizers:
            for group in optimizer.param_groups if (optimizer := reference()) else ():
                members += group["params"]
        return members

    def _rescan(self, model: torch.nn.Module) -> None:
        inventory = self._take_inventory(model)
        self._whole: tuple[list[Any], list[Any]] = inventory.views, self._members(inventory.views)
        turns = min(1 + len(inventory.views) // _VIEWS_IN_A_TURN, _MOST_TURNS)
        shares = (inventory.views[turn::turns] for turn in range(turns))
        self._shares: deque[tuple[list[Any], list[Any]]] = deque((views, self._members(views)) for views in shares)
        items = [item for item in inventory.items if self._is_mine(item)]
        if len(items) > MAX_PARAMETERS:
            raise ValueError(f"{len(items):,} parameters are over the limit of {MAX_PARAMETERS:,}")
        self.items, self.tensors = items, [item.tensor for item in items]
        own = inventory.clippable
        self.clippable = self.tensors if own is not None and _are_same(own, self.tensors) else own
        if self._follow:
            self._follow(inventory.modules)
        names = {item.prefix + item.name for item in inventory.items}
        for alias, name in self.ties.items() if self._index == 0 else ():
            if alias in names and name in names:
                self.untied = [clean_name(name), clean_name(alias)]
        self.ties = inventory.ties
        self.ids = set(map(id, self.tensors))
        self.ddps = [weakref.ref(ddp) for ddp in inventory.ddps]
        self.orphans = [i for i, item in enumerate(items) if not item.optimizers]
        self.has_fsdp2 = inventory.has_fsdp2
        self.is_staged = any(item.prefix for item in items)
        self.is_taken_over = is_under_zero(self.tensors)
        self.has_copies = any(item.is_copy for item in items)
        self._dtensors = [i for i, tensor in enumerate(self.tensors) if internals.is_dtensor(tensor)]
        self._placements = {i: self.tensors[i].placements for i in self._dtensors}
        self._indirect = self._dtensors + [i for i, item in enumerate(items) if item.part is not None]
        self._forms = [0] * len(items), [0] * len(items)
        self._describe()

    def _is_mine(self, item: Item) -> bool:
        if internals.is_dtensor(item.tensor) and item.tensor.device_mesh.get_coordinate() is None:
            return False
        return self._index in (item.optimizers or {0}) and self._settings.is_chosen(item.name)

    def _describe(self) -> None:
        """Keeps the same layout for as long as it is true, so that it is not sent again."""
        settings, items = self._settings, self.items
        spreads = [item.spread or UNDECLARED for item in items]
        for i, placements in self._placements.items():
            spreads[i] = self.meshes.spread(self.tensors[i].device_mesh, placements) or UNDECLARED
        by_hand = [settings.is_sharded(item.name) for item in items]
        layout = make_layout([item.prefix + item.name for item in items], settings)
        common = [name for name, own in zip(layout.names, by_hand, strict=True) if not own]
        layout = replace(
            with_forms(layout, [_form_of(item) for item in items]),
            placements=[
                split_by_hand(spread.placement, settings) if own else spread.placement
                for spread, own in zip(spreads, by_hand, strict=True)
            ],
            whole=not any(by_hand) and any(spread.ranks == settings.world_size > 1 for spread in spreads),
            model=f"{counted(len(common), 'parameter')} ({hashlib.sha256(repr(common).encode()).hexdigest()[:8]})",
        )
        self.is_all_declared = all(spread.ranks > 1 for spread in spreads)
        self.has_terms = any(placement.terms > 1 for placement in layout.placements)
        if any(getattr(layout, field.name) != getattr(self.layout, field.name) for field in fields(Layout)):
            self.layout = layout


def _are_same(these: list[Any], those: list[Any]) -> bool:
    return len(these) == len(those) and all(map(operator.is_, these, those))


def _form_of(item: Item) -> tuple[Any, Any]:
    if torch.nn.parameter.is_lazy(item.tensor):
        return None, None
    shape = (item.tensor if item.part is None else item.part).shape
    return shape if item.shape is None else item.shape, item.tensor.dtype
