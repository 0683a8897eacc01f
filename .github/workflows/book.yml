name: Book
on:
  push:
    branches: [main]
permissions:
  contents: read
concurrency: book
jobs:
  build:
    runs-on: ubuntu-latest
    timeout-minutes: 40
    env:
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version-file: .python-version
      - run: make book
      - uses: actions/upload-pages-artifact@v3
        with:
          path: _build/html
      - uses: actions/upload-artifact@v4
        with:
          name: notebooks
          path: _build/html/_sources/notebooks

  # The repository's Pages source must be set to "GitHub Actions".
  deploy:
    needs: build
    runs-on: ubuntu-latest
    permissions:
      pages: write
      id-token: write
    environment:
      name: github-pages
      url: ${{ steps.pages.outputs.page_url }}
    steps:
      - id: pages
        uses: actions/deploy-pages@v4

  # Colab opens a notebook only from a branch. This one holds the site's downloads, which begin by
  # installing the commit that made them.
  colab:
    needs: build
    runs-on: ubuntu-latest
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v4
      - run: git switch --orphan colab
      - uses: actions/download-artifact@v4
        with:
          name: notebooks
          path: notebooks
      - run: |
          git add notebooks
          git -c user.name="$GITHUB_ACTOR" -c user.email="$GITHUB_ACTOR@users.noreply.github.com" \
            commit --quiet --message "Publish the notebooks of $GITHUB_SHA"
          git push --force origin colab
