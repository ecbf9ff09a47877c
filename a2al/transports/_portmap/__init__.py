"""Asking the router to forward a port, by NAT-PMP or by UPnP."""
