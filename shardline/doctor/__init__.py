"""`shardline doctor`. Whatever touches a driver runs in a process of its own, which is killed if it hangs."""
