# The public API. Type checkers read this file, and __init__.py imports each name from it on first access.
from .core.errors import Busy as Busy
from .core.errors import UserError as UserError
from .core.settings import Settings as Settings
from .core.settings import load_settings as load_settings
from .inference.labeller import Label as Label
from .inference.labeller import Labeller as Labeller
from .instances.gallery import Gallery as Gallery
from .instances.recognizer import Recognizer as Recognizer
from .instances.results import Recognition as Recognition
from .instances.results import Sighting as Sighting
from .jobs.assign import assign as assign
from .jobs.build import build as build
from .jobs.compare_features import compare_features as compare_features
from .jobs.compare_methods import compare_methods as compare_methods
from .jobs.demo import demo as demo
from .jobs.demo import video_demo as video_demo
from .jobs.enroll import enroll as enroll
from .jobs.evaluate import evaluate as evaluate
from .jobs.export import export as export
from .jobs.fetch import fetch as fetch
from .jobs.flickr import flickr as flickr
from .jobs.ingest import ingest as ingest
from .jobs.label import label as label
from .jobs.pick import pick as pick
from .jobs.recognize import recognize as recognize
from .jobs.recognize import recognize_table as recognize_table
from .jobs.refresh import refresh as refresh
from .jobs.report import write_report as write_report
from .jobs.rollback import rollback as rollback
from .storage.model import Model as Model

__version__: str
