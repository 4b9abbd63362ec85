"""``sb3-nesm compare``: train several algorithms on several tasks and seeds, and report on them."""
