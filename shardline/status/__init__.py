"""What `shardline status` reads and shows."""
