"""Input processing: validates a request, and turns it into token ids and sampling parameters."""
