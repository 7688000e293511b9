"""Process start-up, the mesh, and sharding rules by logical axis."""
