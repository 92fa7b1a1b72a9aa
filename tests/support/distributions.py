"""Whether two seeded samples come from one distribution. A true match fails once in about 100,000 seeds."""

from collections import Counter

from scipy import stats

_SIGNIFICANCE = 1e-5


def assert_same_distribution(ours, theirs):
    assert stats.ks_2samp(ours, theirs, method="asymp").pvalue > _SIGNIFICANCE


def assert_same_shares(ours, theirs):
    """For categories."""
    ours = Counter(ours)
    theirs = Counter(theirs)
    assert ours.keys() == theirs.keys()
    assert stats.chi2_contingency([(ours[key], theirs[key]) for key in ours]).pvalue > _SIGNIFICANCE
