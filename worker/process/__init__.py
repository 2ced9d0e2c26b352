"""The life of a rank's process: joining, starting up, and its link to the coordinator."""
