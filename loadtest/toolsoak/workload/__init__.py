"""Cases, the order in which stages draw them, and the requests that they become."""
