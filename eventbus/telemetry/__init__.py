"""What eventbus tells other tools: metrics and probes, traces, and fields on log records."""
