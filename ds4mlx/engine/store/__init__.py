"""Where sequences' state is kept between requests: the prefix cache, in memory and on disk, and session files."""
