"""One delivery in, one outcome out. No AWS, no SQL."""
