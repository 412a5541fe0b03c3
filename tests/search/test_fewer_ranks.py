"""The small layout on which a large layout's finding is shrunk."""

from seqcheck import Layout
from seqcheck.search.shrink import same_axes


def test_a_smaller_layout_keeps_every_axis_and_a_middle_stage():
    assert same_axes(Layout(tp=6, pp=8, cp=9, dp=5)) == Layout(tp=2, pp=3, cp=3, dp=5)
