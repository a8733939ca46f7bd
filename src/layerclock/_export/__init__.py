"""`Profile` in; table, page, chart, trace, pstats, CSV or JSON out, and JSON back in."""
