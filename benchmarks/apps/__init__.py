"""Unlike Flower apps, trained by stock Flower and by `deploy.start` on its defaults."""
