"""Getting runs onto devices, within a spending cap."""
