"""Students with memory: choosing a few terms to remember, and offering students behind them."""
