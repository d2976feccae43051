"""The linear models beside refitting: speed, scale and the true gap."""
