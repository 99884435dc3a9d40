"""The members of `DdpWrappedModel` that a backend may override, in three parts: `layout`, `step` and `saving`.

Every default here is right for a model that each rank holds whole. Methods are local unless they say that they are
collective. What is only for callers is in `accel.parallel.wrapped_model`.
"""
