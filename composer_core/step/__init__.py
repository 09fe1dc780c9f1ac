"""The step layer: the updates that one batch makes. Start reading at ``_step.py``."""
