"""Every ToolBench file format, name rule and legacy quirk."""
