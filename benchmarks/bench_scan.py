"""Times `summarize` against reading the bytes, `torch._foreach_norm`, and the same statistics in torch ops."""

import torch

from gradvitals_kernels import summarize
from harness import DTYPES, MODELS, Shapes, against, gradients, medians, print_header, print_row, timed, transformer


def torch_statistics(tensors: list[torch.Tensor]) -> None:
    for x in tensors:
        x.norm(), x.mean(), x.std(correction=0), x.abs().max(), (x == 0).sum(), x.isnan().sum(), x.isinf().sum()


def measure(name: str, dtype: str, tensors: list[torch.Tensor], *, targets: bool) -> None:
    # The quickest plain read that torch offers: one multi-threaded sum over one buffer of the same size.
    block = torch.ones(sum(x.nbytes for x in tensors) // 4)
    large = block.nbytes > 1e8
    contenders = {
        "ours": timed(lambda: summarize(tensors)),
        "read": timed(block.sum),
        "norm": timed(lambda: torch._foreach_norm(tensors)),
    }
    seconds = medians(contenders, 41 if large else 301)
    slow = medians({"ours": contenders["ours"], "ops": timed(lambda: torch_statistics(tensors))}, 5 if large else 21)
    print_row(
        name,
        dtype,
        f"{seconds['ours'] * 1e3:.2f} ms",
        against(seconds["ours"] / seconds["read"], "x", at_most=1.15 if targets and large else None),
        against(seconds["ours"] / seconds["norm"], "x", at_most=1.0 if targets else None),
        against(slow["ops"] / slow["ours"], "x", at_least=25 if targets else None),
    )


def unusual_inputs() -> dict[str, list[torch.Tensor]]:
    shapes: Shapes = transformer(512, 6, 20000, 512)
    convolutions = gradients([(c, c, 3, 3) for c in (64, 128, 256, 512) for _ in range(6)], torch.float32)
    return {
        "29M, float16": gradients(shapes, torch.float16),
        "29M, float64": gradients(shapes, torch.float64),
        "29M, all NaN": [x.fill_(torch.nan) for x in gradients(shapes, torch.float32)],
        "29M, mean above spread": [x + 1 for x in gradients(shapes, torch.float32)],
        "channels-last convolutions": [x.to(memory_format=torch.channels_last) for x in convolutions],
        "6 tiny tensors": gradients([(32, 32), (32,)] * 3, torch.float32),
    }


def main() -> None:
    print_header("summarize", "tensors", "dtype", "time", "/ reading", "/ `_foreach_norm`", "faster than torch ops")
    for name, shapes in MODELS.items():
        for dtype in DTYPES:
            measure(name, dtype, gradients(shapes, DTYPES[dtype]), targets=True)
    for name, tensors in unusual_inputs().items():
        measure(name, str(tensors[0].dtype).removeprefix("torch."), tensors, targets=False)


if __name__ == "__main__":
    main()
