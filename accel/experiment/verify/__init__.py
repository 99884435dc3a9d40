"""`accel verify`: whether a config's layout computes what one process would, and if not, why.

`run` takes the steps. The layout and its reference (`references`) are each a `sides.Side`. `comparing` holds their
difference against what rounding explains, `causes` experiments on the model, and `report` says what was found.
"""
