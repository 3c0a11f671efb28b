"""A loop or a branch of the user's, with its variables."""

from __future__ import annotations

from collections.abc import Hashable
from types import CellType, FunctionType
from typing import Any

from tensorbackend.frontend.rewriter import Site


class Construct:
    def __init__(self, site: tuple[Any, ...], *blocks: Any) -> None:
        self.site = Site(*site)
        self.blocks = [block for block in blocks if block is not None]
        self.key: Hashable = self.blocks[0].__code__.co_filename, self.site.line, self.site.column, len(blocks)
        self.cells: dict[str, CellType] = {}
        for block in self.blocks:
            if type(block) is FunctionType:
                self.cells.update(zip(block.__code__.co_freevars, block.__closure__ or (), strict=True))
        self.live = [self.cells[name] for name in self.site.live]
        self.dead = [self.cells[name] for name in self.site.assigned if name not in self.site.live]
