"""Running per-person work as tasks on partitions of the cohort: on this machine's cores, or on Spark."""
