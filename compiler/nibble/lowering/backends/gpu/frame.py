"""What a kernel can do on any GPU: number its threads, share memory, wait, and exchange values."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from mlir import ir
from mlir.dialects import amdgpu, gpu, memref, scf

from nibble.graph.index import Index
from nibble.lowering.backends.nvidia.instructions import follow_previous_kernel
from nibble.lowering.emit.frame import Frame, LaunchConfig, lane, lanes_of
from nibble.lowering.emit.ssa import Val, constant, from_lanes, intrinsic, type_of
from nibble.lowering.integers import ceil_div, round_up
from nibble.targets import Gpu
from nibble.targets.description import AmdGpu
from nibble_runtime.errors import Error
from nibble_runtime.executable import Platform, TensorMap

BLOCK = 256
MOST_THREADS = 1024

MOST_AMD_LAUNCH = (1 << 32) - 1
"""Threads in one launch. The dispatch packet counts them in 32 bits, and HIP refuses more."""

MOST_CUDA_GRID = (1 << 31) - 1
"""Workgroups in one launch."""

SHARED_ALIGNMENT = 1024
"""The swizzle of `wgmma` works on address bits, and repeats after eight rows of 128 bytes."""


class GpuFrame(Frame):
    target: Gpu

    def __init__(self, target: Gpu, kernel: gpu.GPUFuncOp, maps_by_value: bool) -> None:
        super().__init__(target)
        self._kernel, self.maps_by_value = kernel, maps_by_value

    def start(self, grid: int, block: int, together: int | None = None) -> tuple[Index, Index]:
        """The workgroup's number, and the thread's in it. Registers are rationed so that `together` share an SM."""
        if together:
            self._kernel.attributes["nvvm.minctasm"] = ir.Attribute.parse(f"{together} : i32")
        if block > MOST_THREADS:
            raise Error(f"a workgroup of {block} threads is past the limit of {MOST_THREADS}")
        if grid > (most := MOST_AMD_LAUNCH // block if self.target.platform is Platform.AMD else MOST_CUDA_GRID):
            raise Error(f"it needs {grid} workgroups of {block} threads; on {self.target} a launch may have {most}")
        self.launch = LaunchConfig(grid, block)
        workgroup, thread = Val(gpu.block_id(gpu.Dimension.x)), Val(gpu.thread_id(gpu.Dimension.x))
        return self.variable(workgroup, grid), self.variable(thread, block)

    def grouped_by_die(self, workgroup: Index) -> Index:
        """A new number, by which workgroups that share an L2 are neighbours. The hardware deals them out in turn."""
        dies, count = self.target.dies if isinstance(self.target, AmdGpu) else 1, self.launch.grid
        if dies == 1 or count <= dies:
            return workgroup
        die = workgroup % dies
        return self.variable(self.emit(die * (count // dies) + die.clamp(0, count % dies) + workgroup // dies), count)

    def items(self, extent: int, cost: int) -> Iterator[Index]:
        block = min(BLOCK, round_up(extent, self.target.wave))
        workgroup, thread = self.start(ceil_div(extent, block), block)
        item = workgroup * block + thread
        for _ in self.when_below((item, extent)):
            yield item if item.high < extent else self.variable(self.emit(item), extent)

    def store(self, value: Val, buffer: ir.Value, offset: Index) -> None:
        """LLVM for AMD aborts on rounding five to seven floats as it stores them, so those go as four and the rest."""
        if not 4 < (lanes := lanes_of(offset)) < 8 or self.target.platform is not Platform.AMD:
            return super().store(value, buffer, offset)
        for first, count in ((0, 4), (4, lanes - 4)):
            part = offset.substitute(dict.fromkeys(lane(lanes).variables, lane(count) + first))
            super().store(value.shuffle(range(first, first + count)), buffer, part)
        return None

    def rolled(self, extent: int, carried: list[Val], step: Callable[[Index, list[Val]], list[Val]]) -> list[Val]:
        """As `fold`. LLVM for AMD may not unroll it, as it would then load for many steps at once, and spill."""
        results = self.fold(extent, carried, step)
        if extent > 1 and self.target.platform is Platform.AMD:
            never = ir.Attribute.parse("#llvm.loop_annotation<unroll = <disable = true>>")
            results[0].ir.owner.attributes["loop_annotation"] = never
        return results

    def combine_across(self, value: Val, threads: int, combine: Callable[[Val, Val], Val]) -> Val:
        """A butterfly. A group is active or idle as a whole, so no lane reads from an idle one."""
        if threads > self.target.wave or threads & threads - 1:
            raise Error(f"the threads of a row must be a power of two within a wave, not {threads}")
        for bit in range(threads.bit_length() - 1):
            value = combine(value, self.exchange(value, 1 << bit))
        return value

    def exchange(self, value: Val, mask: int) -> Val:
        """The scalar `value` of the lane whose number differs from this one's in the bits of `mask`."""
        words, options = value.bitcast("i32"), [constant(number, "i32").ir for number in (mask, self.target.wave)]
        moved = [Val(gpu.shuffle(words[i].ir, *options, gpu.ShuffleMode.XOR)[0]) for i in range(words.lanes or 1)]
        return from_lanes(moved).bitcast(value.element)[0]

    def exp2(self, x: Val) -> Val:
        """The hardware's own, within two ulps; results below 2^-126 become zero."""
        name = "llvm.amdgcn.exp2" if self.target.platform is Platform.AMD else "llvm.nvvm.ex2.approx.ftz"
        return from_lanes([intrinsic(name, x[i]) for i in range(x.lanes)]) if x.lanes else intrinsic(name, x)

    @contextmanager
    def after_previous_kernel(self) -> Iterator[None]:
        """Global memory may be touched only inside this. On NVIDIA, a kernel starts while the one before still runs."""
        if self.target.platform is Platform.AMD:
            yield
            return
        with self._inside(scf.IfOp(follow_previous_kernel().ir).then_block):
            yield
            scf.yield_([])

    def tensor_map(self, description: TensorMap) -> tuple[ir.Value, int]:
        """The kernel's table of tensor maps, which becomes its last argument, and this map's place in it."""
        entry = self._kernel.entry_block
        if not self.launch.maps:
            entry.add_argument(type_of("!llvm.ptr"), self._kernel.location)
        self.launch = replace(self.launch, maps=(*self.launch.maps, description))
        return entry.arguments[len(entry.arguments) - 1], len(self.launch.maps) - 1

    def shared(self, size: int) -> ir.Value:
        """The kernel's shared memory, as bytes. CUDA gives more than 48 KiB only to an array sized at launch."""
        if size > self.target.shared_memory:
            raise Error(f"{size} bytes of shared memory are past the {self.target.shared_memory} of {self.target}")
        at_launch = self.target.platform is Platform.NVIDIA
        type = ir.Type.parse(f"memref<{0 if at_launch else size}xi8, 3>")
        name = f"{self._kernel.name.value}_shared"
        with ir.InsertionPoint(self._kernel):
            if at_launch:
                memref.global_(name, type, alignment=SHARED_ALIGNMENT)
            else:
                undefined = ir.UnitAttr.get()
                memref.global_(
                    name, type, sym_visibility="private", initial_value=undefined, alignment=SHARED_ALIGNMENT
                )
        self.launch = replace(self.launch, shared=size if at_launch else 0)
        return memref.get_global(type, name)

    def barrier(self) -> None:
        """Orders shared memory only, so that loads from global memory stay in flight across it."""
        if self.target.platform is Platform.AMD:
            amdgpu.lds_barrier()
        else:
            gpu.barrier()
