"""Sweeps over settings, without Ray: what to try, how one trial is measured, and which one wins."""
