"""The cost model of time and memory, shared by the planner and gradient buckets.

Hardware: `calibration` measures compute rates and the `network`, and the `bank` keeps them.
A model's pass, on fake tensors: `counts`, which uses `op_trace` and `compiled_blocks`; and for any size, `workload`.
Estimates for the `layouts`: `pricing`, and `stage_pricing` with the pipeline's `schedules`.
Estimates for one purpose each: `splits` and `memory`.
"""
