"""`shardline bench`: fixed workloads through a real server, beside what the hardware allows."""
