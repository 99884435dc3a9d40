"""The one model of time and memory, by which dealing, gradient splits, the pipeline and the dry run price work.

What the hardware can do: `rates`, `link`, `capacity`.
What a model asks of it, measured or counted: `flops`, `passes`, `readiness`, with the clocks in `timing`.
What follows from both: `microbatches`, `layers`, `overlap`, `memory`.
What is kept between runs: `bank`.
"""
