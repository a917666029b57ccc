"""The default model: a logistic regression that is fitted from noisy sums, without TensorFlow.

`fit` has the algorithm, which sees only released values. `sums` has every sum that it releases,
with its sensitivity. Only its queries read rows, through the patterns of `design`.

The words of this package:

- A *cell* is a range of a number, or an id. Cell 0 is a missing number, or an unknown id.
- A *term* is a column, or a *cross* of two or three columns.
- A *basis* maps a term's cells to *features*, at one resolution. No feature is negative.
- A feature's *gain* is the squared factor by which it is multiplied before the noise is added.
- A *head* is the regression for one label.
"""
