"""HTTP/1.1 on service streams: serving ASGI apps, and calling with httpx2's types."""
