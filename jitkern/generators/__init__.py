"""The few code generators that every primitive is described on."""
