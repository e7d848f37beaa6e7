"""From a job's results to its report: metrics, comparisons, gates and doubts."""
