"""A kernel whose stack frame spans several pages must probe them, in the way that the host system expects."""

from concurrent.futures import ThreadPoolExecutor

from puna.jit import I64, Pointer, kernel, loop
from puna.jit.function import get_builder

WORD_COUNT = 30_000


@kernel(I64, I64, I64, I64, I64, I64, returns=I64)
def read_stack_array(isa, index, second, third, fourth, fifth, sixth):
    builder = get_builder()
    words = Pointer(I64, builder.create_name())
    builder.entry.append(f"{words.name} = alloca i64, i64 {WORD_COUNT}")
    for position in loop(WORD_COUNT):
        words[position] = position * second
    return words[index] + third + 10 * fourth + 100 * fifth + 1000 * sixth


def test_large_frame_and_stack_arguments_work_on_a_new_thread():
    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(read_stack_array.compile(), 29_999, 10_000, 1, 2, 3, 4).result()

    assert result == 299_994_321
