"""`accel verify`: whether a config's layout computes what one process would, and if not, why.

`run` takes the steps, on the layout and on its reference (`references`). `comparing` checks their difference against
rounding error, `causes` experiments on the model, and `report` formats the findings.
"""
