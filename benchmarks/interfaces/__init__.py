"""Times every command and public Python call, on small and large inputs."""
