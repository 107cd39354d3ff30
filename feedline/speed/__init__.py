"""How fast a run is, where its time goes, and which loader is fastest."""
