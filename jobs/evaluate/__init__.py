"""Setting predictions against true labels: counts, metrics, comparisons and gates."""
