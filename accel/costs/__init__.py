"""The one model of time and memory, by which dealing, gradient splits, the pipeline and `auto` price work.

What the hardware can do: `rates`, `link`, `network`, `capacity`; measured by `calibration`.
What a model asks of it, measured or counted: `flops`, `passes`, `readiness`, with the clocks in `timing`.
The same without memory: `counts`, which runs a `hollow` model under a `ledger`, and `workload`.
What follows from both: `microbatches`, `layers`, `overlap`, `memory`; and for any of the `layouts`, `pricing` and
`stage_pricing`.
What is kept between runs: `bank`.
"""
