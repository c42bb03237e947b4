"""Trees over the sites, on which they forward downloads and add up uploads."""
