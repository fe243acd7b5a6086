import gc
import weakref
from dataclasses import replace

import numpy as np
import pytest

import nibble
from nibble.graph import ElementType
from nibble_runtime import dlpack
from nibble_runtime.executable import Platform, Tensor
from support.running import require_device

MATRIX = Tensor("x", ElementType.BF16, (3, 8), (8, 1))


def lent(tensor, address=4096, waits=None):
    """Nothing reads the memory, so any address will do."""
    return dlpack.GpuArray(tensor, Platform.NVIDIA, address, (waits if waits is not None else []).append, print)


def test_a_capsule_describes_the_tensor_and_orders_the_streams():
    waits = []
    assert dlpack.address_of(lent(MATRIX, 4096, waits), MATRIX, Platform.NVIDIA, stream=77) == 4096
    assert waits == [77]


def test_a_capsule_keeps_its_array_alive():
    array = lent(MATRIX)
    capsule, alive = array.__dlpack__(), weakref.ref(array)
    del array
    gc.collect()
    assert alive()
    del capsule
    gc.collect()
    assert not alive()


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (np.zeros((3, 8)), "must be a DLPack tensor on NVIDIA GPU 0"),
        (replace(lent(MATRIX), _number=1), "is on NVIDIA GPU 1, and the program is on NVIDIA GPU 0"),
        (lent(Tensor("x", ElementType.F16, (3, 8), (8, 1))), "must hold bfloat16"),
        (lent(Tensor("x", ElementType.BF16, (8, 3), (3, 1))), r"must have shape \[3, 8\], not \[8, 3\]"),
        (lent(Tensor("x", ElementType.BF16, (3, 8), (1, 3))), r"must have strides \[8, 1\], not \[1, 3\]"),
        (lent(MATRIX, 4098), "must start on a multiple of 16 bytes"),
    ],
    ids=["host", "device", "type", "shape", "strides", "alignment"],
)
def test_a_tensor_that_would_need_a_copy_is_refused(given, message):
    with pytest.raises(nibble.Error, match=message):
        dlpack.address_of(given, MATRIX, Platform.NVIDIA, stream=0)


def square(target, **options):
    program = nibble.program()
    main = program.get_main_module()
    x = main.add_parameter("x", nibble.shape(type="half_type", lens=[256, 256]))
    main.add_return([main.add_instruction(nibble.op("dot"), [x, x])])
    program.compile(nibble.get_target(target), **options)
    return program


def test_the_cpu_takes_no_gpu_tensors():
    with pytest.raises(nibble.Error, match="does not run on a GPU here"):
        square("cpu").run({"x": lent(MATRIX)})


def test_torch_tensors_go_in_and_out_on_their_stream():
    program = square("sm_90")
    require_device("sm_90")
    torch = pytest.importorskip("torch")
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        x = torch.randint(-2, 3, (256, 256), device="cuda").half()
        [output] = program.run_async({"x": x}, stream.cuda_stream)
        first, wanted, address = torch.from_dlpack(output), x @ x, output.data_ptr()
        del output
        second = torch.from_dlpack(*program.run_async({"x": x.mul_(2)}, stream.cuda_stream))
        assert first.data_ptr() == address != second.data_ptr()  # The first is still held, so it is not overwritten.
        assert torch.equal(first, wanted) and torch.equal(second, 4 * wanted)
    np.testing.assert_array_equal(np.asarray(*program.run({"x": x})), second.cpu().numpy())


def test_arguments_stay_on_the_gpu_without_offloading():
    program = square("sm_90", offload_copy=False)
    require_device("sm_90")
    x = np.random.default_rng(0).integers(-2, 3, (256, 256)).astype(np.float16)
    given = nibble.allocate_gpu(program.get_output_shapes()[0])
    [returned] = program.run({"x": nibble.to_gpu(x), "main:#output_0": given})
    for output in (returned, given):
        np.testing.assert_array_equal(np.asarray(nibble.from_gpu(output)), x @ x)
